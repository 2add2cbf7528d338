# Cross-compiles for macOS on ARM with the zig of PyPI's ziglang package, which needs nothing from Apple.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_CXX_COMPILER "${CMAKE_CURRENT_LIST_DIR}/c++")
set(CMAKE_CXX_ARCHIVE_CREATE "python-zig ar qcs <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_FINISH "")
# CMake insists on this tool, which only an install of shared libraries would run, so it gets the command `true`.
set(CMAKE_INSTALL_NAME_TOOL true)
