# Run at every build: writes OUTPUT from base/version.c.in, and leaves it untouched if nothing
# changed. The hash covers file contents, not git's state, so an archive and a clone agree.
set(patterns)
foreach(folder base cli cmake comm coordinator kernels launch model proto text worker)
  foreach(ending c h cu cuh def proto cmake txt)
    list(APPEND patterns ${ROOT}/${folder}/*.${ending})
  endforeach()
endforeach()
file(GLOB_RECURSE sources RELATIVE ${ROOT} ${patterns})

set(summary "${COMPILERS}")
foreach(source CMakeLists.txt ${sources})
  if(EXISTS ${ROOT}/${source})  # An editor's lock file is a dangling link.
    file(SHA256 ${ROOT}/${source} sum)
    string(APPEND summary "\n${sum} ${source}")
  endif()
endforeach()
string(SHA256 hash "${summary}")
string(SUBSTRING ${hash} 0 12 hash)

if(HAVE_CUDA)
  set(cuda true)
else()
  set(cuda false)
endif()
configure_file(${ROOT}/base/version.c.in ${OUTPUT} @ONLY)
