"""From a checkpoint's files to the matrices that kernels take."""
