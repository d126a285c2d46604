import os

import torch

if not torch.cuda.is_available():  # Triton reads this when it is imported, which transformers may bring about
    os.environ["TRITON_INTERPRET"] = "1"
