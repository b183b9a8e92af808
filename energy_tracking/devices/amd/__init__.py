"""AMD boards, through the amdsmi library, sysfs, amd-smi or rocm-smi."""
