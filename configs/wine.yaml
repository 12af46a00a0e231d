# 13 chemical measurements of 178 wines, reduced to the 2 components that best separate their 3 cultivars.
input:
  path: build/data/wine
  label: cultivar
  features: "*"
fit:
  where: split = 'train'  # the test rows are written too, and measure accuracy
output:
  path: build/wine
  report: true
