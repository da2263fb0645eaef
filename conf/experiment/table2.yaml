# @package _global_
# Table 2 of Fard et al. (2011) on the surrogate and, with domain.recordings=FOLDER, the recordings.
defaults:
  - override /task: transfer
  - override /domain: epilepsy_recorded
  - _self_

task:
  study: table2
  runs: 50
