name: slurm
cpus_per_rank: 4
minutes: 240
