# `trainworks worker` serves this as trainworks/default. For a work pool of your own, name it
# under `work_pool`, run `prefect deploy --all`, and start its worker in this folder.
deployments:
  - name: default
    entrypoint: trainworks.flows.pipeline.pipeline
    description: The Trainworks pipeline. `overrides` takes Hydra overrides.
    parameters:
      overrides: []
    work_pool:
      name: trainworks
      job_variables:
        working_dir: "{{ $PWD }}"
pull: []
