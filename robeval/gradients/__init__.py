"""What an attacker differentiates: a gradient mode for each stage, and EOT over the draws."""
