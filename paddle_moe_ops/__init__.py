"""NVFP4 mixture-of-experts inference for PaddlePaddle.

`functional` has the operators, `nn` the layers and `compat` drop-ins for FlashInfer. Importing one
builds the native code if it has not been built for this Paddle; importing this package alone does
not even import Paddle.
"""

__version__ = "0.2.0"
