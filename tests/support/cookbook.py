"""llama-cookbook's flags, restated, and a record of which ones a test shows."""

RECIPE = "train_split test_split data_path"
COOKBOOK = {
    "train_config": """
        model_name tokenizer_name dataset batching_strategy context_length batch_size_training val_batch_size
        gradient_accumulation_steps gradient_clipping gradient_clipping_threshold num_epochs max_train_step
        max_eval_step lr weight_decay gamma seed num_workers_dataloader run_validation mixed_precision use_fp16
        use_peft peft_method from_peft_checkpoint freeze_layers num_freeze_layers freeze_LLM_only quantization
        enable_fsdp low_cpu_fsdp one_gpu use_fast_kernels output_dir save_model save_optimizer
        dist_checkpoint_root_folder dist_checkpoint_folder use_wandb save_metrics flop_counter flop_counter_start
        use_profiler profiler_dir""",
    "fsdp_config": """
        sharding_strategy hsdp sharding_group_size replica_group_size checkpoint_type fsdp_activation_checkpointing
        fsdp_cpu_offload pure_bf16 optimizer mixed_precision use_fp16""",
    "lora_config": "r lora_alpha lora_dropout target_modules bias task_type inference_mode",
    "llama_adapter_config": "adapter_len adapter_layers",
    "quantization_config": "quant_type compute_dtype use_double_quant quant_storage",
    "wandb_config": "project entity job_type tags group notes mode",
    "samsum_dataset": RECIPE,
    "grammar_dataset": RECIPE,
    "alpaca_dataset": RECIPE,
    "custom_dataset": f"{RECIPE} file",
}
FLAGS = {f"{group}.{name}" for group, names in COOKBOOK.items() for name in names.split()}
NOTICED = {
    "train_config.num_workers_dataloader": (4, "is no longer needed"),
    "train_config.low_cpu_fsdp": (True, "is no longer needed"),
    "train_config.one_gpu": (True, "is no longer needed"),
    "train_config.use_fast_kernels": (True, "is no longer needed"),
    "train_config.save_optimizer": (True, "is no longer needed"),
    "train_config.save_metrics": (True, "is no longer needed"),
    "fsdp_config.checkpoint_type": ("StateDictType.FULL_STATE_DICT", "is no longer needed"),
    "alpaca_dataset.train_split": ("train", "has no effect: a part"),
    "alpaca_dataset.test_split": ("val", "has no effect: a part"),
    "grammar_dataset.data_path": ("here", "has no effect: train_split"),
}
SHOWN = set(NOTICED)


def shows(group, names):
    """Marks a test as the one that shows these flags' effect."""
    SHOWN.update(f"{group}.{name}" for name in names.split())
    return lambda test: test
