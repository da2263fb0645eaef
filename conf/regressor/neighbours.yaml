_target_: pacrl_torch.regression.neighbours.NearestNeighbours
most: 32
