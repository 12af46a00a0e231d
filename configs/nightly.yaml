# For a scheduler: the components stay aligned between runs, or nothing is published.
# docs/drift-and-checks.md explains how to choose the thresholds for your own table.
input:
  path: ${LDA_DATA:-build/data/synthetic}
  label: segment
  features: "x*"
  where: day >= '${LDA_FIRST_DAY:-2000-01-01}'
fit:
  components: 2  # fixed, so that the output columns never change; low-variance components drift more
  holdout: {share: 0.1, by: user_id}
  align: true
  keep_within: 0.02  # most runs reuse the model, and write only the new partition
output:
  path: ${LDA_OUTPUT:-build/nightly}
  dtype: float32
checks:
  min_rows: 1000
  max_drift: 0.15
  same_classes: 0.002  # a class with a smaller fraction of the rows may appear or disappear
  validate_partitions: true  # compares each new day with the others, so the window cannot dilute a corrupt one
