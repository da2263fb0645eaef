# Is a new policy better than the one that wrote the logs? docs/experiments.md has the details.
_target_: pacrl_torch.experiments.comparison.task.run
policy: ??? # module:function, a table by state, or columns of the log; or a list or mapping of them
baseline: null # another such policy, or the name of one; by default the logging policy
estimator: auto
