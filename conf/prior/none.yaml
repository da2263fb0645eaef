# No related task.
defaults: [default, _self_]

source: false
