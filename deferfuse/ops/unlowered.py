"""What is known of the ops that PyTorch decomposes, or that compute nothing."""

from deferfuse.ops.registry import Memory, Shapes, aten, describe

describe(
    *(aten.empty, aten.empty_strided, aten.empty_like, aten.empty_permuted, aten.new_empty),
    *(aten.new_empty_strided, aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes),
    *(aten.is_same_size, aten.is_set_to, aten._has_same_storage_numel),
    aten._fused_sdp_choice,
    memory=Memory.UNTOUCHED,
)
describe(aten.set_, aten.resize_, aten.resize_as_, aten._resize_output_, memory=Memory.REPLACED)
describe(
    *(aten._pack_padded_sequence, aten._ctc_loss, aten._ctc_loss_backward),
    *(aten._nested_tensor_from_tensor_list, aten.is_pinned, aten._pad_packed_sequence),
    *(aten.tensor_split.tensor_indices_or_sections, aten.ctc_loss.Tensor),
    *(aten.lstm.data, aten.gru.data, aten.rnn_tanh.data, aten.rnn_relu.data),
    *(aten.sparse_coo_tensor, aten._validate_sparse_coo_tensor_args, aten.max_pool1d),
    *(aten.choose_qparams_optimized, aten._rowwise_prune, aten._saturate_weight_to_fp16),
    *(aten._sobol_engine_draw, aten._sobol_engine_ff_, aten._sobol_engine_scramble_),
    *(aten._sobol_engine_initialize_state_, aten._validate_sparse_compressed_tensor_args),
    *(aten.fbgemm_pack_gemm_matrix_fp16, aten.fbgemm_pack_quantized_matrix),
    *(aten.fbgemm_linear_fp16_weight, aten.fbgemm_linear_fp16_weight_fp32_activation),
    *(aten.fbgemm_linear_int8_weight, aten.fbgemm_linear_int8_weight_fp32_activation),
    aten.fbgemm_linear_quantize_weight,
    memory=Memory.ADDRESSED,
)
describe(
    *(aten.zeros, aten.zeros_like, aten.new_zeros, aten.ones, aten.ones_like, aten.new_ones),
    shapes=Shapes.COPIED,
    memory=Memory.MEASURED,
)
describe(
    *(aten.rand, aten.rand_like, aten.randn, aten.randn_like, aten.normal),
    *(aten.addmm, aten.baddbmm, aten.binary_cross_entropy_with_logits),
    shapes=Shapes.COPIED,
)
describe(
    aten.diagonal_copy, aten.select_copy, aten.slice_copy, aten.unfold_copy, shapes=Shapes.CHEAP
)
describe(
    *(aten.diagonal_scatter, aten.select_scatter, aten.slice_scatter),
    shapes=Shapes.CHEAP,
    copies_through_view=True,
)
describe(
    *(aten.diagonal_backward, aten.slice_backward),
    shapes=Shapes.CHEAP | Shapes.UNCHECKED,
    copies_through_view=True,
)
describe(aten.diag_embed, copies_through_view=True)
describe(
    *(aten._fused_rms_norm_backward, aten.rrelu_with_noise_backward),
    aten.soft_margin_loss_backward,
    shapes=Shapes.UNCHECKED,
)
describe(
    *(aten._fused_adam, aten._fused_adamw, aten._fused_adagrad, aten._fused_sgd),
    aten._amp_foreach_non_finite_check_and_unscale,
    shapes=Shapes.PER_ITEM,
)
