find_package(executorch 1.5 CONFIG REQUIRED)
# The package's targets need CMake 3.28, and its variables do not.
find_library(EXECUTORCH_CORE executorch PATHS "${EXECUTORCH_RUNTIME_LIBRARY_DIR}" REQUIRED
  NO_DEFAULT_PATH)

add_library(executorch_objects OBJECT allocator.cpp backend.cpp delegate.cpp)
set_target_properties(executorch_objects PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON)
target_include_directories(executorch_objects SYSTEM PUBLIC ${EXECUTORCH_INCLUDE_DIRS})
target_compile_definitions(executorch_objects PUBLIC ${EXECUTORCH_COMPILE_DEFINITIONS})
target_link_libraries(executorch_objects PUBLIC model "${EXECUTORCH_CORE}")

add_library(executorch SHARED)
add_library(trtcompile::executorch ALIAS executorch)
set_target_properties(executorch PROPERTIES
  OUTPUT_NAME trtcompile_executorch INSTALL_RPATH "${EXECUTORCH_RUNTIME_LIBRARY_DIR}")
target_link_libraries(executorch PRIVATE executorch_objects)
target_include_directories(executorch INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
# A program need not call the library, which registers itself, so the linker must be told to keep it.
target_link_options(executorch INTERFACE LINKER:--no-as-needed)
install(TARGETS executorch EXPORT trtcompileTargets LIBRARY DESTINATION lib)
