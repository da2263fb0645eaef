_target_: pacrl_torch.experiments.evaluation.task.run
true_states: 2000 # where a simulator's true values are measured; 0 skips that
