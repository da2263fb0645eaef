# SciPy's L-BFGS-B, or Adam if a batch size is given.
steps: 100
batch_size: null # in independent units
