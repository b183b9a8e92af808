"""NVIDIA boards through nvidia-smi, for where NVML cannot be loaded."""
