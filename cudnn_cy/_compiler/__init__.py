"""From a program to steps that cuDNN accepts: rewrite, choose layouts, partition, lower, plan memory, link."""
