stoker_library(execute USES plan device step)
