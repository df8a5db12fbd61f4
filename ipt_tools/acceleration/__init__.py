"""Faster encoding and training, with the mathematics of `ipt.Backbone`. See docs/speed.md.

fast_backbone   `FastBackbone`, for any device. The commands use it
preprocessing   its decoding and resizing on the CPU
vit             its ViT, in parts that the fine-tuning baselines and IPT+ also use
cuda_backbone   `CudaBackbone`, which adds the two modules below, and decoding in processes
graphs          compiled transformer blocks, replayed as CUDA graphs
resize          small images cropped and resized on the GPU
"""
