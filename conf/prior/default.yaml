_target_: pacrl_torch.experiments.problem.source_priors
source: null # learn a prior on the simulator's source task; null does so where there is one
std: 0.1 # of that prior; a saved one has its own
path: null # a saved posterior, or a list of them
structure: auto # how weights may depart from the prior: auto, smooth, sparse or independent
