"""How well priors transfer: the experiments of Fard et al. (2011), and a wider suite."""
