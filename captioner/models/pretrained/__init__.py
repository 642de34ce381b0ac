"""A pretrained vision-language model as a captioner."""
