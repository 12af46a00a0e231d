# 10 million rows of 64 features in daily partitions, in memory that does not grow with the rows.
input:
  path: build/data/synthetic
  label: segment
  features: "x*"
fit:
  components: 8
  holdout: {share: 0.1, by: user_id}
output:
  path: build/synthetic
  dtype: float32
  report: true
compute:
  memory: 1GiB
