trainer:
  strategy:
    class_path: lightning_zero.ZeroStrategy
    init_args:
      stage: 3
      offload: true
      activation_checkpointing: [tiny_gpt.Block]
  accelerator: cpu
  devices: 2
  max_steps: 200
  gradient_clip_val: 1.0
model:
  layers: 2
