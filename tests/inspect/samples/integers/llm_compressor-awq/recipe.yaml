default_stage:
  default_modifiers:
    AWQModifier:
      requires_calibration_data: true
      mappings:
      - smooth_layer: re:.*input_layernorm$
        balance_layers: ['re:.*(q|q_a)_proj$', 're:.*kv_a_proj_with_mqa$']
        activation_hook_target: null
      - smooth_layer: re:.*q_a_layernorm$
        balance_layers: ['re:.*q_b_proj$']
        activation_hook_target: null
      - smooth_layer: re:.*kv_a_layernorm$
        balance_layers: ['re:.*kv_b_proj$']
        activation_hook_target: null
      - smooth_layer: re:.*post_attention_layernorm$
        balance_layers: ['re:.*mlp.gate$', 're:.*gate_proj$', 're:.*up_proj$']
        activation_hook_target: null
      - smooth_layer: re:.*up_proj$
        balance_layers: ['re:.*down_proj$']
        activation_hook_target: null
      offload_device: !!python/object/apply:torch.device [cpu]
      duo_scaling: true
      n_grid: 20
    QuantizationModifier:
      config_groups:
        all:
          targets: [Linear]
          weights: {num_bits: 4, type: int, symmetric: true, group_size: 32, strategy: group,
            dynamic: false, observer: memoryless_minmax}
          input_activations: null
          output_activations: null
          format: null
      targets: [Linear]
      ignore: [lm_head, model.embed_tokens, 're:.*mlp.gate$']
      bypass_divisibility_checks: false
      requires_calibration_data: false
