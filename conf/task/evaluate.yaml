_target_: pacrl_torch.experiments.evaluation.task.run
