# What the schemas do not say. In every list, `name` stands for all of an operator's overloads, `name.overload` for
# one, and `name.default` for the one that has no overload name.

left_out:
  - reason: torch's own dispatcher is tuned by hand
    ops: [div.Tensor, div.Tensor_mode, logit, sigmoid, softmax, tanh]
  - reason: its result is uninitialised, so no test can check it
    ops: [empty]
  - reason: its default LAPACK driver does not always give the same result twice
    ops: [linalg_lstsq]
  - reason: it changes its inputs
    ops: [native_batch_norm]
  - reason: it is for sparse tensors
    ops: [ccol_indices, coalesce, col_indices, crow_indices, indices, row_indices, sspaddmm, values]
  - reason: it needs an accelerator
    ops: [pin_memory]
  - reason: it converts between devices and dtypes, which torch's own dispatcher and graph passes handle
    ops: [to]
  - reason: TorchScript cannot call it
    ops: [view.dtype]
  - reason: Static Runtime removes it from the graph
    ops: [detach]
  - reason: its out form can give a wrong shape or wrong values
    ops: [binary_cross_entropy, fft_ihfft2, fft_ihfftn, linalg_lu_solve]
  - reason: its out form rounds differently, so the first run would differ from the others
    ops: [adaptive_avg_pool3d, linear]
  - reason: its out form can give other strides, so a later `view` could fail on the second run
    ops: [cholesky, fft_fft, fft_fft2, fft_fftn, fft_hfft, fft_hfft2, fft_hfftn, fft_ifft, fft_ifft2, fft_ifftn,
          fft_irfft, fft_irfft2, fft_irfftn, fft_rfft, fft_rfft2, fft_rfftn]

# What torch's own generator covers and the general rules would not. `out_form` says when the out form is called:
# always, for contiguous inputs, or never. The `reason` is why it is not always.
covered:
  - out_form: always
    ops: [_add_relu.Tensor, _addmm_activation, _autocast_to_full_precision, _autocast_to_reduced_precision, _conj,
          _convert_indices_from_coo_to_csr, _convert_indices_from_csr_to_coo, _log_softmax, _log_softmax_backward_data,
          _logcumsumexp, _neg_view, _scaled_mm, _softmax, _softmax_backward_data, adaptive_max_pool2d_backward,
          adaptive_max_pool3d_backward, elu_backward, gelu_backward, hardshrink_backward, hardsigmoid_backward,
          leaky_relu_backward, sigmoid_backward, silu_backward, softplus_backward, softshrink_backward, tanh_backward,
          threshold_backward]
  - out_form: contiguous
    reason: it calls the functional form unless its inputs are contiguous, as the out form would give other strides
    ops: [diff, kron, special_ndtr, take]
  - out_form: never
    reason: it calls the functional form, as the out form gives other strides and a later `view` could fail
    ops: [cholesky_solve, linalg_matrix_power, linalg_tensorinv, matrix_power, nanquantile, quantile]
  - out_form: never
    reason: it calls the functional form, as the auto-generated out form only does the same and copies the result
    ops: [_test_functorch_fallback, prod.default]

# Test inputs, as TorchScript in which N is the size, 4 or 12. A key is an argument's name, a type (for arguments of
# that type with no default), or a local variable that starts with an underscore. A later rule wins.
inputs:
  # Elementwise functions.
  - ops: [abs, absolute, angle, ceil, copysign, elu, fix, floor, frac, gelu, hardshrink, hardsigmoid, hardswish,
          hardtanh, leaky_relu, round, sgn, sign, signbit, softshrink, special_round, trunc]
    Tensor: torch.randn(N, N) * 3
  - {ops: [gelu, gelu_backward], approximate: '"tanh"'}
  - {ops: [acosh, arccosh, mvlgamma, special_multigammaln, special_zeta], Tensor: "torch.rand(N, N) + 1.5", Scalar: 2.5}
  - ops: [bitwise_and, bitwise_left_shift, bitwise_not, bitwise_or, bitwise_right_shift, bitwise_xor, eq, floor_divide,
          gcd, isin, lcm, ldexp, ne, not_equal]
    Tensor: torch.randint(1, 7, [N, N])
    Scalar: 2
  - {ops: [ldexp], self: "torch.rand(N, N)"}
  - {ops: [heaviside, logical_and, logical_not, logical_or, logical_xor, nonzero, nonzero_static],
     Tensor: "torch.randint(0, 2, [N, N]).float()", size: N}
  - {ops: [all], self: "torch.rand(N, N) * (1 - torch.eye(N) * torch.arange(N).remainder(2))"}
  - {ops: [any], self: "torch.eye(N) * torch.arange(N).remainder(2)"}
  - {ops: [isin], test_elements: "torch.tensor([2, 5])"}
  - {ops: [isneginf, isposinf, nan_to_num], self: "torch.randint(-1, 2, [N, N]) / 0", posinf: 3.0, neginf: -2.0}
  - {ops: [clamp.default, clip.default], min: 0.3, max: 0.6}
  - {ops: [clamp.Tensor, clip.Tensor], min: "torch.rand(N, N) / 2"}
  - {ops: [divide], rounding_mode: '"floor"'}
  - {ops: [where], condition: "torch.rand(N, N) < 0.5"}
  - {ops: [_conj, conj, conj_physical, imag, real, view_as_real],
     self: "torch.complex(torch.rand(N, N), torch.rand(N, N))"}
  - ops: [special_chebyshev_polynomial_t, special_chebyshev_polynomial_u, special_chebyshev_polynomial_v,
          special_chebyshev_polynomial_w, special_hermite_polynomial_h, special_hermite_polynomial_he,
          special_laguerre_polynomial_l, special_legendre_polynomial_p, special_shifted_chebyshev_polynomial_t,
          special_shifted_chebyshev_polynomial_u, special_shifted_chebyshev_polynomial_v,
          special_shifted_chebyshev_polynomial_w]
    Tensor: torch.rand(N, N) * 4
    Scalar: 3

  # Reductions, sorting and searching.
  - ops: [all.dims, amax, amin, any.dims, hash_tensor, linalg_vector_norm, nanmean, nansum, std.correction,
          var.correction]
    dim: "[1]"
  - {ops: [aminmax, argmax, argmin], dim: 1}
  - {ops: [kthvalue, topk], k: N // 2}
  - {ops: [nanquantile, quantile], dim: 1}
  - {ops: [nanquantile.default, quantile.default], q: torch.rand(3)}
  - {ops: [prod.default], self: "torch.rand(N, N) + 0.6"}
  - {ops: [norm, renorm], p: 2}
  - {ops: [nuclear_norm.dim], dim: "[0, 1]"}
  - {ops: [bucketize, histogram.bins_tensor, searchsorted], _sorted: "torch.linspace(0, 1, N)", boundaries: _sorted,
     bins: _sorted, sorted_sequence: _sorted, side: '"left"'}
  - {ops: [histc, histogram.bin_ct], bins: N, range: "[0.0, 1.0]"}

  # Factories.
  - {ops: [arange, range], start: 1, end: N}
  - {ops: [eye, fft_fftfreq, fft_rfftfreq, full, ones, zeros], n: N, m: N + 1, size: "[N, 3]"}
  - {ops: [linspace, logspace], Tensor: "torch.rand([])", steps: N}
  - {ops: [linspace.default, logspace.default], end: 2}

  # Indexing.
  - ops: [gather, scatter, scatter_add, scatter_reduce, take_along_dim]
    _index: torch.rand(N, N).argsort()
    index: _index
    indices: _index
  - {ops: [scatter], index: "_index[:, :2]"}
  - {ops: [index_add, index_copy, index_reduce, index_select], index: torch.randperm(N)}
  - {ops: [scatter], reduce: '"multiply"'}
  - {ops: [index_reduce, scatter_reduce], reduce: '"amax"'}
  - {ops: [take], index: "torch.randint(0, N * N, [N, 3])"}
  - {ops: [_convert_indices_from_coo_to_csr], self: "torch.randint(0, N, [N]).sort()[0]", size: N}
  - {ops: [_convert_indices_from_csr_to_coo], crow_indices: torch.arange(N + 1), col_indices: torch.randperm(N)}
  - {ops: [masked_select], mask: "torch.arange(N * N).view(N, N) % 3 == 0"}

  # Linear algebra.
  - {ops: [addbmm, baddbmm, bmm], Tensor: "torch.rand(2, N, N)"}
  - {ops: [addbmm], self: "torch.rand(N, N)"}
  - {ops: [addmv, addr, dot, ger, outer, vdot], Tensor: torch.rand(N), mat: "torch.rand(N, N)"}
  - {ops: [mv], vec: torch.rand(N)}
  - {ops: [cross, linalg_cross], Tensor: "torch.rand(N, 3)"}
  - {ops: [tensordot], dims_self: "[1]", dims_other: "[0]"}
  - ops: [cholesky_inverse, cholesky_solve, inverse, linalg_cholesky, linalg_cholesky_ex, linalg_cond, linalg_det,
          linalg_eigh, linalg_eigvalsh, linalg_inv, linalg_inv_ex, linalg_ldl_factor, linalg_ldl_factor_ex,
          linalg_ldl_solve, linalg_matrix_power, linalg_matrix_rank, linalg_pinv, linalg_solve, linalg_solve_ex,
          linalg_solve_triangular, linalg_tensorinv, linalg_tensorsolve, matrix_power, triangular_solve]
    _root: torch.rand(N, N)
    Tensor: _root @ _root.t() / N + torch.eye(N)
  - {ops: [linalg_matrix_power, linalg_tensorinv, matrix_power], n: -1, ind: 1}
  # TorchScript knows a dtype by its number: 5 is float16, 6 float32, 15 bfloat16 and 24 float8_e4m3fn.
  - {ops: [_scaled_mm], Tensor: "torch.rand(N, N).to(24)", scale_a: torch.rand(1), scale_b: torch.rand(1), out_dtype: 6}
  - {ops: [linalg_cond.p_str, linalg_norm.ord_str], str: '"fro"'}
  - {ops: [linalg_matrix_norm.default], ord: 1}
  - {ops: [linalg_matrix_rank.tol_tensor], tol: torch.tensor(0.01)}
  - {ops: [linalg_pinv.default], rcond: 0.01}
  - {ops: [linalg_pinv.rcond_tensor], rcond: torch.tensor(0.01)}
  - {ops: [linalg_tensorsolve], other: torch.rand(N)}
  - ops: [linalg_ldl_solve]
    _ldl: torch.linalg_ldl_factor(_root @ _root.t() + torch.eye(N))
    LD: _ldl[0]
    pivots: _ldl[1]
  - ops: [lu_solve, lu_unpack]
    _lu: torch.linalg_lu_factor(torch.rand(N, N) + torch.eye(N).flip(0) * N)
    LU_data: _lu[0]
    LU_pivots: _lu[1]
  - {ops: [linalg_householder_product, orgqr, ormqr], tau: torch.rand(N), input2: torch.rand(N)}

  # Losses.
  - {ops: [huber_loss, mse_loss, smooth_l1_loss, soft_margin_loss], reduction: 0}
  - {ops: [multi_margin_loss, nll_loss, nll_loss_forward], target: torch.randperm(N), reduction: 0}
  - {ops: [multilabel_margin_loss, multilabel_margin_loss_forward], target: "torch.randint(0, 2, [N, N])", reduction: 0}
  - {ops: [nll_loss2d, nll_loss2d_forward], self: "torch.rand(2, 3, N, N)", target: "torch.randint(0, 3, [2, N, N])"}

  # Gradients.
  - ops: [_add_relu, elu_backward, hardshrink_backward, hardsigmoid_backward, leaky_relu_backward, softplus_backward,
          softshrink_backward, threshold_backward]
    Tensor: torch.randn(N, N) * 3
  - {ops: [_log_softmax_backward_data, _softmax_backward_data], input_dtype: 6}
  - {ops: [adaptive_max_pool2d_backward], grad_output: "torch.rand(2, 3, 2, 2)", self: "torch.rand(2, 3, N, N)",
     indices: "torch.randint(0, N * N, [2, 3, 2, 2])"}
  - {ops: [adaptive_max_pool3d_backward], grad_output: "torch.rand(2, 2, 2, 2)", self: "torch.rand(2, 3, N, N)",
     indices: "torch.randint(0, N * N, [2, 2, 2, 2])"}

  # Pooling, padding, resampling and convolution.
  - ops: [reflection_pad1d, replication_pad1d, upsample_linear1d, upsample_nearest1d]
    self: torch.rand(2, 3, N)
    output_size: "[N + 3]"
  - ops: [adaptive_avg_pool2d, adaptive_max_pool2d, avg_pool2d, fractional_max_pool2d, im2col, max_pool2d_with_indices,
          reflection_pad2d, replication_pad2d, slow_conv_transpose2d, thnn_conv2d, upsample_bicubic2d,
          upsample_bilinear2d, upsample_nearest2d]
    self: torch.rand(2, 3, N, N)
    weight: torch.rand(3, 3, 2, 2)
    kernel_size: "[2, 2]"
    output_size: "[N // 2, 2]"
    random_samples: torch.rand(2, 3, 2)
  - ops: [adaptive_max_pool3d, avg_pool3d, fractional_max_pool3d, max_pool3d_with_indices, reflection_pad3d,
          replication_pad3d, slow_conv3d, slow_conv3d_forward, slow_conv_transpose3d, upsample_nearest3d,
          upsample_trilinear3d]
    self: torch.rand(2, 3, 4, N, N)
    weight: torch.rand(3, 3, 2, 2, 2)
    kernel_size: "[2, 2, 2]"
    output_size: "[2, N // 2, 2]"
    random_samples: torch.rand(2, 3, 3)
  - {ops: [col2im], self: "torch.rand(2, 3, N * N)", output_size: "[N, N]", padding: "[0, 0]"}
  - {ops: [max_unpool2d], self: "torch.rand(1, 1, N, N)", indices: "torch.randperm(N * N).view_as(self)",
     output_size: "[N, N + 1]"}
  - {ops: [max_unpool3d], self: "torch.rand(1, 1, 1, N, N)", indices: "torch.randperm(N * N).view_as(self)",
     output_size: "[2, N, N]"}

  # Views.
  - {ops: [_autocast_to_reduced_precision], cpu_enabled: "True", cuda_dtype: 5, cpu_dtype: 15}
  - {ops: [_autocast_to_full_precision], self: "torch.rand(N, N).to(15)", cpu_enabled: "True"}
  - {ops: [as_strided], size: "[2, N]", stride: "[1, 2]", storage_offset: 1}
  - {ops: [broadcast_to, expand], size: "[2, N, N]"}
  - {ops: [chunk, dsplit, hsplit, split, tensor_split, vsplit], self: "torch.rand(N, N, N)", int: 2, SymInt: 2}
  - {ops: [dsplit.array, hsplit.array, tensor_split.indices, vsplit.array], indices: "[1, 3]"}
  - {ops: [split.sizes, split_with_sizes], split_size: "[1, N - 1]", split_sizes: "[1, N - 1]"}
  - {ops: [narrow.Tensor, tensor_split], start: torch.tensor(1), tensor_indices_or_sections: "torch.tensor([1, 3])"}
  - {ops: [moveaxis.int, movedim.int, swapaxes, swapdims, transpose], source: 0, axis0: 0, dim0: 0}
  - {ops: [moveaxis.intlist, movedim.intlist, permute], source: "[0]", destination: "[1]", dims: "[1, 0]"}
  - {ops: [reshape, unflatten, view.default], shape: "[2, -1]", size: "[2, -1]", sizes: "[2, -1]"}
  - {ops: [slice], start: 1}
  - {ops: [squeeze], self: "torch.rand(N, 1, N)"}
  - {ops: [squeeze.dims], dim: "[1]"}
  - {ops: [view_as_complex], self: "torch.rand(N, 2)"}
