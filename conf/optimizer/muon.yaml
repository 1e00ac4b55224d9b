name: muon
momentum: 0.95
betas: [0.9, 0.95]
eps: 1.0e-8
