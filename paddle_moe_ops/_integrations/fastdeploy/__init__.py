"""FastDeploy's names, settings, loaders and DeepEP runners, for `paddle_moe_ops.quantization`."""
