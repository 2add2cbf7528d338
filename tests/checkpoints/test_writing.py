import torch
from safetensors.torch import save

from forerun.checkpoints.writing import write_tensors


def test_a_file_has_the_bytes_that_the_library_would_write(tmp_path):
    dtypes = torch.uint8, torch.float16, torch.int32, torch.float32, torch.int64
    tensors = {str(dtype): torch.arange(15).view(3, 5).to(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 4), "strided": torch.arange(6.0).view(2, 3).T}
    write_tensors(tmp_path / "file", tensors, {"note": 'a "b"'})
    expected = save({name: tensor.contiguous() for name, tensor in tensors.items()}, {"note": 'a "b"'})
    assert (tmp_path / "file").read_bytes() == expected
