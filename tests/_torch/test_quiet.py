"""A first compile prints nothing of torch's."""


def test_a_cuda_toolkit_with_no_gpu_is_not_mentioned(project):
    """Only a CUDA build of torch looks for one."""
    project.write(
        "main.py",
        """
        function = magi_compile(lambda x: x.sin() + 1)
        same(function(torch.ones(3)), torch.ones(3).sin() + 1)
        emit(function)
        """,
    )
    found = project.run(MAGI_COMPILE_BACKEND="inductor", CUDA_HOME=project.folder, CUDA_VISIBLE_DEVICES="")
    assert (found["piece_compiles"], found["stderr"]) == (1, "")
