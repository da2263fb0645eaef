# Your own logs; docs/data.md describes the formats and options.
_target_: pacrl_torch.domains.logs.LogFiles
path: ??? # a file, a Minari folder, or Parquet shards
gamma: ???
reward_range: null # [low, high]; a certificate needs this or return_range
return_range: null
stationary: false
finite_horizon: null # the steps after which the task itself ends
mixing_time: null # in steps, for one long trajectory
forgetting_time: null # or the paper's τ
columns: null # {rewards: profit, observations: [age, lab_*]}, where names are not the usual ones
ends: null # terminated or truncated, where the file does not say
time_limit: null # or the number of steps at which episodes were cut off
episodes: null # rows, chains, blocks or ids: what one episode is, where the file leaves it open
resets: null # next_step, same_step, at_truncation, after_last_flag or as_logged
late_rewards: false # whether a row's reward belongs to the step into it
missing_rewards: null # the number that a blank stands for, or truncate
drop: null # [padding, last_rewards]: what may be left out
time_format: null # for strptime, where dates are ambiguous
text: null # columns that hold names though some look like numbers
decimal: null
encoding: utf-8
stream: false # for Parquet files that do not fit in memory
