default_stage:
  default_modifiers:
    GPTQModifier:
      config_groups:
        all:
          targets: [Linear]
          weights:
            num_bits: 4
            type: int
            symmetric: true
            group_size: 32
            strategy: group
            dynamic: false
            actorder: !!python/object/apply:compressed_tensors.quantization.quant_args.ActivationOrdering [
              static]
            observer: memoryless_minmax
          input_activations: null
          output_activations: null
          format: null
      targets: [Linear]
      ignore: [lm_head, model.embed_tokens, 're:.*mlp.gate$']
      bypass_divisibility_checks: false
      requires_calibration_data: true
      block_size: 128
      dampening_frac: 0.01
      actorder: static
      batched_quantization: auto
