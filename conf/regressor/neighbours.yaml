_target_: pacrl_torch.selection.regression.neighbours.NearestNeighbours
most: 32
