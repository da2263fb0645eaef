# The posterior that an earlier run saved.
defaults: [default, _self_]

source: false
path: ???
