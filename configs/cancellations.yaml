# The tutorial's imbalanced table: python -m pipeline.prepare cancellations build/data/cancellations
input:
  path: build/data/cancellations
  label: status
  positive: cancelled
  features: [distance, sched_dep_time, "weather.*"]
  categorical: [carrier, origin]
  missing: mean
fit:
  holdout: {share: 0.2, by: date}
output:
  path: build/cancellations
  predict: true
  report: true
checks:
  min_metrics: {roc_auc: 0.75}
