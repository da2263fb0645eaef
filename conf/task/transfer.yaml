# An experiment of the paper. It fixes its own domains, features and priors, and runs evaluate untuned.
_target_: pacrl_torch.experiments.transfer.task.run
study: table1 # or table2, figure1
runs: null # of each task; null is the study's own number
recordings: ${oc.select:domain.recordings,null} # without them, the recorded model is left out
