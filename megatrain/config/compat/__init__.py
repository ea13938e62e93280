"""Other trainers' settings: DeepSpeed's JSON, and the flags of Megatron-DeepSpeed and GLM."""
