"""Every private or version-dependent use of PyTorch. Each file's public names are this package's too.

Reach a private name through `needed` or `optional`, so that a release without it costs only speed.
"""

from anyorder._torch.decorators import *
from anyorder._torch.dynamo import *
from anyorder._torch.engine import *
from anyorder._torch.fakes import *
from anyorder._torch.forward_mode import *
from anyorder._torch.function_calls import *
from anyorder._torch.functionalize import *
from anyorder._torch.interposing import *
from anyorder._torch.modes import *
from anyorder._torch.modules import *
from anyorder._torch.names import *
from anyorder._torch.onnx import *
from anyorder._torch.operators import *
from anyorder._torch.overriding import *
from anyorder._torch.tensors import *
from anyorder._torch.torchscript import *
from anyorder._torch.transforms import *
from anyorder._torch.vendors import *
