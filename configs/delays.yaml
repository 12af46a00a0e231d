# The output of `lda-stage init build/data/delays --label arrival`, with another output.path. `make delays` runs it.
# 336,776 rows. The column statistics are from all rows, with 4 classes.
# `lda-stage plan` estimates the resources of this job, and `lda-stage run` runs it.
input:
  path: build/data/delays
  label: arrival
  # SQL expressions that improved a fit on held-out rows. A difference is in seconds.
  derived:
    time_hour_weekday: weekday("time_hour")
    time_hour_month: month("time_hour")
  # Listed by name, so that a new input column becomes a passthrough column. Patterns such as "x*" also work.
  features:
    - distance  # 0% null
    - sched_dep_time  # 0% null
    - dep_delay  # 2.5% null
    - weather.temp  # 0.5% null
    - weather.humid  # 0.5% null
    - weather.wind_speed  # 0.5% null
    - weather.wind_gust  # 76.1% null
    - weather.precip  # 0.5% null
    - weather.pressure  # 11.5% null
    - weather.visib  # 0.5% null
  # One indicator feature per value, including null. Beyond max_categories, the infrequent values share one.
  categorical:
    - carrier  # 16 values, 0% null
    - origin  # 3 values, 0% null
    - dest  # 105 values, 0% null
    - time_hour_weekday  # derived
    - time_hour_month  # derived
  max_categories: 100
  # Excluded from the fit:
  #   tailnum: 4,043 distinct values in 334,264 rows, like an id or free text
  #   month: a partition key. To use it as a feature, list it under categorical
  # For a null, NaN or infinite feature value: mean imputes it, skip gives the row null scores, and error stops the run.
  missing: mean
fit:
  # linear, spline (a curve for each feature) or rbf (also interactions). `lda-stage tune --basis` compares them.
  basis: spline  # selected by a comparison on held-out rows
  # null keeps all components: min(classes - 1, features). A number fixes the count of output columns.
  components: null
  # 0 to 1, or auto.
  shrinkage: 0
  # true aligns the components with those of the previous run.
  align: false
  # Held-out rows are not fitted and measure the accuracy. They are scored too, and marked in the column held_out.
  holdout: {share: 0.2}  # by a hash of the features; add `by: COLUMN` to keep related rows together
output:
  path: build/delays
  prefix: ld
  dtype: float64
  # true writes report.html, with plots of sampled rows.
  report: false
checks:
  # Fails the run, and publishes nothing, if a new or changed partition differs too much from the others.
  validate_partitions: true
