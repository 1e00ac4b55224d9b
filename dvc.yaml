# `trainworks init` derives the `trainworks stage` entries from params.yaml.
stages:
  preprocess:
    cmd: trainworks stage preprocess
    params:
    - pipeline
    - model.pretrained
    - tokenizer.path
    - tokenizer.vocab_size
    - tokenizer.chat_template
    - pretrain.data
    - pretrain.max_length
    - pretrain.validation
    - pretrain.on_malformed
    - pretrain.prompt_format
    - pretrain.special_text
    - pretrain.unicode
    - pretrain.fim
    - sft.data
    - sft.max_length
    - sft.validation
    - sft.on_malformed
    - sft.prompt_format
    - sft.special_text
    - sft.unicode
    - sft.fim
    - dpo.data
    - dpo.max_length
    - dpo.validation
    - dpo.on_malformed
    - dpo.prompt_format
    - dpo.special_text
    - dpo.unicode
    - dpo.fim
    - grpo.data
    - grpo.max_length
    - grpo.validation
    - grpo.on_malformed
    - grpo.prompt_format
    - grpo.special_text
    - grpo.unicode
    - grpo.fim
    - grpo.max_new_tokens
    - eval.data
    - eval.max_length
    - eval.validation
    - eval.on_malformed
    - eval.prompt_format
    - eval.special_text
    - eval.unicode
    - eval.fim
    - eval.pairs
    - eval.tasks
    - eval.limit
    - eval.max_new_tokens
    outs:
    - outputs/preprocess
  estimate:
    cmd: trainworks stage estimate
    deps:
    - outputs/preprocess
    params:
    - pipeline
    - precision
    - model.pretrained
    - model.spec
    - model.operators
    - estimate.memory_gb
    - estimate.margin
    - pretrain.batch_size
    - pretrain.optimizer.name
    - pretrain.optimizer.options
    - pretrain.lora.rank
    - pretrain.lora.alpha
    - pretrain.lora.dropout
    - pretrain.lora.targets
    - pretrain.lora.tokens
    - pretrain.parallel
    - pretrain.micro_batch_tokens
    - sft.batch_size
    - sft.optimizer.name
    - sft.optimizer.options
    - sft.lora.rank
    - sft.lora.alpha
    - sft.lora.dropout
    - sft.lora.targets
    - sft.lora.tokens
    - sft.parallel
    - sft.micro_batch_tokens
    - dpo.batch_size
    - dpo.optimizer.name
    - dpo.optimizer.options
    - dpo.lora.rank
    - dpo.lora.alpha
    - dpo.lora.dropout
    - dpo.lora.targets
    - dpo.lora.tokens
    - dpo.loss
    - dpo.label_smoothing
    - dpo.sft_weight
    - dpo.parallel
    - dpo.micro_batch_tokens
    - grpo.batch_size
    - grpo.optimizer.name
    - grpo.optimizer.options
    - grpo.lora.rank
    - grpo.lora.alpha
    - grpo.lora.dropout
    - grpo.lora.targets
    - grpo.lora.tokens
    - grpo.max_new_tokens
    - grpo.top_k
    - grpo.top_p
    - grpo.stop
    - grpo.group_size
    - grpo.beta
    - grpo.kl_correction
    - grpo.normalize
    - grpo.scale_advantages
    - grpo.mask_truncated
    - grpo.skip_uniform
    - grpo.parallel
    - grpo.micro_batch_tokens
    - launcher
    - plugins
    - companions
    outs:
    - outputs/estimate
  pretrain:
    cmd: trainworks stage pretrain
    deps:
    - outputs/preprocess
    - outputs/estimate
    params:
    - pipeline
    - pretrain.init
    - seed
    - precision
    - model.pretrained
    - model.spec
    - pretrain.steps
    - pretrain.epochs
    - pretrain.batch_size
    - pretrain.shuffle
    - pretrain.validate_every
    - pretrain.optimizer.name
    - pretrain.optimizer.lr
    - pretrain.optimizer.betas
    - pretrain.optimizer.eps
    - pretrain.optimizer.weight_decay
    - pretrain.optimizer.clip
    - pretrain.optimizer.options
    - pretrain.schedule.name
    - pretrain.schedule.warmup
    - pretrain.schedule.floor
    - pretrain.lora.rank
    - pretrain.lora.alpha
    - pretrain.lora.dropout
    - pretrain.lora.targets
    - pretrain.lora.tokens
    - pretrain.router.balance
    - pretrain.router.z_loss
    - pretrain.router.bias_rate
    - plugins
    - companions
    outs:
    - outputs/pretrain
  sft:
    cmd: trainworks stage sft
    deps:
    - outputs/preprocess
    - outputs/estimate
    - outputs/pretrain
    params:
    - pipeline
    - sft.init
    - seed
    - precision
    - sft.steps
    - sft.epochs
    - sft.batch_size
    - sft.shuffle
    - sft.validate_every
    - sft.optimizer.name
    - sft.optimizer.lr
    - sft.optimizer.betas
    - sft.optimizer.eps
    - sft.optimizer.weight_decay
    - sft.optimizer.clip
    - sft.optimizer.options
    - sft.schedule.name
    - sft.schedule.warmup
    - sft.schedule.floor
    - sft.lora.rank
    - sft.lora.alpha
    - sft.lora.dropout
    - sft.lora.targets
    - sft.lora.tokens
    - sft.router.balance
    - sft.router.z_loss
    - sft.router.bias_rate
    - plugins
    - companions
    outs:
    - outputs/sft
  dpo:
    cmd: trainworks stage dpo
    deps:
    - outputs/preprocess
    - outputs/estimate
    - outputs/sft
    params:
    - pipeline
    - dpo.init
    - seed
    - precision
    - dpo.steps
    - dpo.epochs
    - dpo.batch_size
    - dpo.shuffle
    - dpo.validate_every
    - dpo.optimizer.name
    - dpo.optimizer.lr
    - dpo.optimizer.betas
    - dpo.optimizer.eps
    - dpo.optimizer.weight_decay
    - dpo.optimizer.clip
    - dpo.optimizer.options
    - dpo.schedule.name
    - dpo.schedule.warmup
    - dpo.schedule.floor
    - dpo.lora.rank
    - dpo.lora.alpha
    - dpo.lora.dropout
    - dpo.lora.targets
    - dpo.lora.tokens
    - dpo.router.balance
    - dpo.router.z_loss
    - dpo.router.bias_rate
    - dpo.beta
    - dpo.loss
    - dpo.label_smoothing
    - dpo.sft_weight
    - plugins
    - companions
    outs:
    - outputs/dpo
  grpo:
    cmd: trainworks stage grpo
    deps:
    - outputs/preprocess
    - outputs/estimate
    - outputs/sft
    params:
    - pipeline
    - grpo.init
    - seed
    - precision
    - grpo.steps
    - grpo.epochs
    - grpo.batch_size
    - grpo.shuffle
    - grpo.validate_every
    - grpo.optimizer.name
    - grpo.optimizer.lr
    - grpo.optimizer.betas
    - grpo.optimizer.eps
    - grpo.optimizer.weight_decay
    - grpo.optimizer.clip
    - grpo.optimizer.options
    - grpo.schedule.name
    - grpo.schedule.warmup
    - grpo.schedule.floor
    - grpo.lora.rank
    - grpo.lora.alpha
    - grpo.lora.dropout
    - grpo.lora.targets
    - grpo.lora.tokens
    - grpo.router.balance
    - grpo.router.z_loss
    - grpo.router.bias_rate
    - grpo.max_new_tokens
    - grpo.temperature
    - grpo.top_k
    - grpo.top_p
    - grpo.stop
    - grpo.group_size
    - grpo.rewards
    - grpo.beta
    - grpo.kl_correction
    - grpo.normalize
    - grpo.scale_advantages
    - grpo.mask_truncated
    - grpo.skip_uniform
    - plugins
    - companions
    outs:
    - outputs/grpo
  eval:
    cmd: trainworks stage eval
    deps:
    - outputs/preprocess
    - outputs/pretrain
    - outputs/sft
    - outputs/dpo
    - outputs/grpo
    params:
    - pipeline
    - seed
    - precision
    - model.pretrained
    - eval.max_length
    - eval.prompt_format
    - eval.special_text
    - eval.unicode
    - eval.max_new_tokens
    - eval.temperature
    - eval.top_k
    - eval.top_p
    - eval.stop
    - eval.tasks
    - eval.lm_eval.tasks
    - eval.lm_eval.include
    - eval.lm_eval.shots
    - eval.lm_eval.chat
    - eval.limit
    - eval.samples
    - eval.pass_at
    - eval.grader
    - plugins
    - companions
    outs:
    - outputs/eval
    metrics:
    - outputs/scores.json:
        cache: false
