# The tutorial's job: 64 pixels of handwritten digits.
input:
  path: build/data/digits
  label: digit
  features: "pixel_*"
fit:
  holdout: {share: 0.25, by: id}
output:
  path: build/digits
  report: true
