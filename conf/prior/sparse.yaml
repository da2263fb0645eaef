# No related task; few weights matter.
defaults: [default, _self_]

source: false
structure: sparse
