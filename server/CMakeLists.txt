foreach(folder device plan engine rpc)
  add_subdirectory(${folder})
endforeach()
