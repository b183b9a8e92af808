"""NVIDIA GPUs through nvidia-smi, for where NVML cannot be loaded."""
