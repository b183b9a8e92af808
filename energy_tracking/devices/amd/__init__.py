"""AMD GPUs, through the amdsmi library, sysfs, amd-smi or rocm-smi."""
