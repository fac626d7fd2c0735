"""`verify=True`: compares the steps of a plan with float64."""
