# Your own logs; docs/data.md describes the formats and options.
_target_: pacrl_torch.domains.logs.LogFiles
path: ??? # a file, a Minari folder, or Parquet shards
gamma: ???
reward_range: null # [low, high]; a certificate needs this or return_range
return_range: null
stationary: false
forgetting_time: null # for one long trajectory
columns: null # {rewards: profit, observations: [age, lab_*]}, where names are not the usual ones
ends: null # terminated or truncated, where the file does not say
time_limit: null # or the number of steps at which episodes were cut off
text: null # columns that hold names though some look like numbers
decimal: null
encoding: utf-8
stream: false # for Parquet files that do not fit in memory
