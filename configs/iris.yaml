# Fisher's own example: 4 measurements to 2 components, scaled as R's MASS prints them.
input:
  path: build/data/iris
  label: species
  features: ["sepal_*", "petal_*"]
fit:
  components: 2
  scaling: unbiased
output:
  path: build/iris
