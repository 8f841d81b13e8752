mod lines;
mod printing;
mod reads;
