//! Why a field cannot be read exactly.

/// The message is the reason for a hard deny, and follows a description of the request.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("has a field {name} that cannot be read exactly: {cause}")]
pub struct FieldError {
    pub name: String,
    pub cause: Cause,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Cause {
    #[error("the body is compressed")]
    Compressed,
    #[error("the request needs exactly one Content-Type")]
    ContentTypeCount,
    #[error("its Content-Type may have no parameter but charset=utf-8")]
    ContentTypeParameter,
    #[error("it is not a whole number once it is scaled")]
    Fractional,
    #[error("it is named in the query")]
    InQuery,
    #[error("the body is not JSON of the shape that its pointer names")]
    JsonShape,
    #[error("the body is not plainly of a type that box.toml names for it")]
    MediaType,
    #[error("it is not a plain decimal number")]
    NotDecimal,
    #[error("the body is too large or too slow to hold, or is a WebSocket")]
    NotHeld,
    #[error("its key is repeated, or spelled in another way")]
    RepeatedFormKey,
    #[error("a key is repeated, or spelled in another way")]
    RepeatedJsonKey,
    #[error("it is too large")]
    TooLarge,
    #[error("it has too many digits")]
    TooManyDigits,
}
