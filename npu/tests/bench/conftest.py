from npu.tests.server.conftest import folder, server  # noqa: F401
